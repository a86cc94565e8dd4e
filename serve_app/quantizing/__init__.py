"""`tokenray quantize`. Serving imports nothing from here."""
