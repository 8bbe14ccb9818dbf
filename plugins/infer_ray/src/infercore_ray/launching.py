"""Reserves a placement group for each replica, and keeps an actor in each of its bundles.

The groups and the actors belong to this driver's job, so Ray removes them if this process is killed.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from infercore import ConfigError
from infercore.plugins import Launch
from infercore_ray import actor, shortage
from infercore_ray.connection import connected
from infercore_ray.wishes import Wishes

logger = logging.getLogger("infercore.ray")

_TICK_S = 0.1
_RETRY_S = 1
_FIRST_START_S = 120
_SETTLING_S = 1  # for Ray to count as free what the groups had reserved

ray.cloudpickle.register_pickle_by_value(actor)


async def run(launch: Launch, wishes: Wishes) -> None:
    async with connected(wishes.address):
        with ExitStack() as held:
            groups = []
            for _ in range(launch.replicas):
                groups.append(group := placement_group([wishes.bundle] * launch.nodes, wishes.placement))
                held.callback(remove_placement_group, group)  # and its actors with it
            if await _are_placed(groups, wishes.wait):
                await _keep_all(launch, wishes, groups)
        await asyncio.sleep(_SETTLING_S)
        machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        raise ConfigError(shortage.explain(launch, wishes, machines, ray.available_resources()))


async def _are_placed(groups: Sequence[PlacementGroup], patience: float) -> bool:
    deadline = time.monotonic() + max(patience, _SETTLING_S)
    for group in groups:
        while not await asyncio.to_thread(group.wait, _TICK_S):
            if time.monotonic() > deadline:
                return False
    return True


async def _keep_all(launch: Launch, wishes: Wishes, groups: Sequence[PlacementGroup]) -> None:
    resources = dict(wishes.bundle)
    own = {
        "num_cpus": resources.pop("CPU"),
        "num_gpus": resources.pop("GPU", 0),
        "memory": resources.pop("memory", None),
    }
    settings = {**launch.settings, "threads": launch.settings["threads"] or max(int(wishes.bundle["CPU"]), 1)}
    kind: Any = ray.remote(actor.Node)
    keeping = []
    for replica, group in enumerate(groups):
        for index in range(launch.nodes):
            place = PlacementGroupSchedulingStrategy(group, index)
            node = kind.options(**own, resources=resources, scheduling_strategy=place, max_restarts=-1).remote()
            keeping.append(asyncio.create_task(_keep(node, settings, launch, replica, index)))
    try:
        await asyncio.gather(*keeping)
    finally:
        for task in keeping:
            task.cancel()


async def _keep(node: Any, settings: dict[str, Any], launch: Launch, replica: int, index: int) -> None:
    """Ray restarts the actor, on another machine if need be. Each time, it must be told to listen again."""
    name, patience, said = f"ray-{replica}-{index}", float(_FIRST_START_S), ""
    is_first = True
    while True:
        try:
            starting = node.start.options(max_task_retries=-1).remote(name, settings)  # so that it waits for a restart
            address, fault = await asyncio.wait_for(starting, patience if is_first else None)
        except asyncio.TimeoutError:
            address, fault = None, f"Ray has not started {name} in {patience:g} s. See the logs of its workers."
        except RayError as error:
            address, fault = None, f"Ray cannot start {name}: {error}"
        if address is not None:
            is_first, said = False, ""
            launch.report(replica, index, address)
            with suppress(RayActorError):
                await node.stay.remote()
            logger.info("The actor of %s is gone. Ray starts it again once there is room.", name)
        elif is_first:
            raise ConfigError(fault)
        else:
            if said != (said := fault):
                logger.warning("%s", fault)
            await asyncio.sleep(_RETRY_S)
