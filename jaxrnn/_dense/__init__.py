"""The time loop: its primitives, their `custom_vjp`, and the reference."""
