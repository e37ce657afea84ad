"""Whole models, each written once, and the ops of three libraries to run them with."""
