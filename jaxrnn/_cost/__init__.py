"""Estimates the time and the scratch memory of a jaxpr, without compiling it."""
