"""The machines' public names. The lazy loader reaches only modules of this package."""

# ruff: noqa: F403
from seawall_machines.changes import *
from seawall_machines.config import *
from seawall_machines.failures.classify import *
from seawall_machines.failures.errors import *
from seawall_machines.failures.foreign import *
from seawall_machines.fallback import *
from seawall_machines.money.balance import *
from seawall_machines.records import *
