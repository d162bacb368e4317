"""Rules, their tracer and the storage formats. Nothing here knows an optimizer or a kind of device."""
