"""Which topics of probes each type of GPU answers."""

import pkgutil

from . import mac_probes, probes

# These of CUDA's topics ask only about mixing devices, and so mean as much on a Mac.
_ON_A_MAC_TOO = ("elementwise", "generated", "indexing", "layers", "optimizers")


def modules(device: str) -> dict[str, str]:
    """By topic, in alphabetical order, the name of the module that holds its probes."""
    found = {topic: f"{probes.__name__}.{topic}" for topic in probes.topics()}
    if device == "mps":
        own = (module.name for module in pkgutil.iter_modules(mac_probes.__path__))
        found = {topic: found[topic] for topic in _ON_A_MAC_TOO}
        found |= {topic: f"{mac_probes.__name__}.{topic}" for topic in own}
    return dict(sorted(found.items()))
