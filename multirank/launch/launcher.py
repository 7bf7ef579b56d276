"""Another home of `Launcher`."""

from multirank.launch.driver.launcher import Launcher as Launcher
