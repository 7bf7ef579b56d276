"""What the plugin's hooks call: options, collection, judging reports, and the terminal's text."""
