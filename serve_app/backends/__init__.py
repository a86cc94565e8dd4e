"""Backends load a family's weights onto one kind of device, and compute its ops there."""
