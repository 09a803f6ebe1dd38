"""Shared by all packages: errors, atomic writes, devices, distributed calls and retries."""
