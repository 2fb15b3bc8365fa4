"""The built-in search spaces, spaces defined in TOML, and users' overrides."""
