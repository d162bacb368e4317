"""Reading `step` and `mu_product`, turning them into coefficients in float64, and advancing them."""

from adamite.engine.clocks.base import Clocks, stay_on_device
from adamite.engine.clocks.device import CountersOnly, DeviceClocks, LeftToKernel, StackedClocks
from adamite.engine.clocks.host import AddressedClocks, HostClocks, cells

__all__ = [
    "AddressedClocks",
    "Clocks",
    "CountersOnly",
    "DeviceClocks",
    "HostClocks",
    "LeftToKernel",
    "StackedClocks",
    "cells",
    "stay_on_device",
]
