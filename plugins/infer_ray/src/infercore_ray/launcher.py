"""Reserves a placement group for each replica, and keeps an actor in each of its bundles.

The groups and the actors belong to this driver's job, so Ray removes them if this process is killed.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from infercore import ConfigError
from infercore.plugins import Launch
from infercore_ray import actor, shortage
from infercore_ray.connection import join
from infercore_ray.resources import Resources

logger = logging.getLogger("infercore.ray")

_RETRY_S = 0.5
_FIRST_START_S = 120
_SETTLING_S = 1  # for Ray to count as free what the groups had reserved

ray.cloudpickle.register_pickle_by_value(actor)


async def run(launch: Launch, resources: Resources) -> None:
    await join(resources.address)
    with ExitStack() as held:
        groups = []
        for _ in range(launch.replicas):
            groups.append(group := placement_group([resources.bundle] * launch.nodes, resources.placement))
            held.callback(remove_placement_group, group)  # and its actors with it
        if await _are_placed(groups, max(resources.wait, _SETTLING_S)):
            await _keep_all(launch, resources, groups)
    await asyncio.sleep(_SETTLING_S)
    machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    raise ConfigError(shortage.explain(launch, resources, machines, ray.available_resources()))


async def _are_placed(groups: Sequence[PlacementGroup], patience: float) -> bool:
    deadline = time.monotonic() + patience
    for group in groups:
        while not await asyncio.to_thread(group.wait, 1):  # it takes whole seconds
            if time.monotonic() > deadline:
                return False
    return True


async def _keep_all(launch: Launch, resources: Resources, groups: Sequence[PlacementGroup]) -> None:
    rest = dict(resources.bundle)
    needs = {"num_cpus": rest.pop("CPU"), "num_gpus": rest.pop("GPU", 0), "memory": rest.pop("memory", None)}
    launch = replace(launch, settings={"threads": max(int(resources.bundle["CPU"]), 1), **launch.settings})
    kind: Any = ray.remote(actor.Node)
    keeping = []
    for replica, group in enumerate(groups):
        for index in range(launch.nodes):
            place = PlacementGroupSchedulingStrategy(group, index)
            placed = kind.options(**needs, resources=rest, scheduling_strategy=place, max_restarts=-1)
            keeping.append(asyncio.create_task(_keep(placed.remote, launch, replica, index)))
    try:
        await asyncio.gather(*keeping)
    finally:
        for task in keeping:
            task.cancel()


async def _keep(create: Callable[[], Any], launch: Launch, replica: int, index: int) -> None:
    """Ray restarts the actor, on another machine if need be. Each time, it must be told to listen again.

    Only the first start can raise. After that, no fault of one node may end the others.
    """
    node, name, said, is_first = create(), f"ray-{replica}-{index}", "", True
    while True:
        try:
            starting = node.start.options(max_task_retries=-1).remote(name, launch.settings)  # it waits for a restart
            address, fault = await asyncio.wait_for(starting, _FIRST_START_S if is_first else None)
        except asyncio.TimeoutError:
            address, fault = None, f"Ray has not started {name} in {_FIRST_START_S} s. See the logs of its workers."
        except RayError as error:  # Ray has given up on this actor
            address, fault = None, f"Ray cannot start {name}: {error}"
            ray.kill(node)
            node = create()
        if address is not None:
            is_first, said = False, ""
            launch.report(replica, index, address)
            with suppress(RayError):
                await node.stay.remote()
            logger.info("The actor of %s is gone. Ray starts it again once there is room.", name)
        elif is_first:
            raise ConfigError(fault)
        elif said != (said := fault):
            logger.warning("%s", fault)
        await asyncio.sleep(_RETRY_S)
