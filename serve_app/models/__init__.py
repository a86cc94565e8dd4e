"""Model families, each written once against `Ops`. Nothing here knows a device or a format."""
