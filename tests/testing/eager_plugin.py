"""A plugin that imports its framework, for which httpx stands in."""

import httpx  # noqa: F401

from infercore_numpy import infercore_engines  # noqa: F401
