"""`init_distributed`: joining the job that a launcher has started."""

from .world import World as World
from .world import init_distributed as init_distributed
