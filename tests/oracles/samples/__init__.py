"""Calls with random options, which the oracles of several libraries share."""
