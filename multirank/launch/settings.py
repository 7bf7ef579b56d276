"""Another name for `Options`."""

from multirank.launch.options import Options

Settings = Options
