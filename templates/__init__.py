"""Jinja templates and the device code they instantiate, installed as `cutlass_codegen.templates`."""
