"""Reading training logs, detecting faults in them, and rendering the report. Nothing here imports torch."""
