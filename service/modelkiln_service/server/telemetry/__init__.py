"""Logs and Prometheus metrics, both kept by the front process."""
