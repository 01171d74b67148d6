"""Which replica runs a job: routing, health and failover."""

from sideband.fleet.fleet import Fleet
from sideband.fleet.replica import Replica
from sideband.fleet.router import Route

__all__ = ["Fleet", "Replica", "Route"]
