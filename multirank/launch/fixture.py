"""Another home of `Torchrun`."""

from multirank.launch.driver.fixture import Torchrun as Torchrun
