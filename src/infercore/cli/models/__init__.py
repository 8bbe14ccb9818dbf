"""`infercore pull`, `list` and `rm`."""

from infercore.cli.models.commands import list_models as list_models
from infercore.cli.models.commands import pull as pull
from infercore.cli.models.commands import rm as rm
