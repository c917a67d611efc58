"""The activities of the four lifecycle workflows, one module for each workflow."""
