"""Rows in batches and in parts, threads, devices and progress: what every other folder runs on."""
