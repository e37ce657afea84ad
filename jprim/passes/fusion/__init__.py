"""The pass that gives a layer and what follows it to one kernel."""
