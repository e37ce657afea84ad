"""The demo: one small model, trained with jprim and with plain JAX."""
