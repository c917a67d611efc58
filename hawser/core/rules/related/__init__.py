"""Rules whose rows depend on other rules' rows: `follows` and `references`."""
