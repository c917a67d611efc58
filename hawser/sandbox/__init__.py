"""A local fleet of real servers, the link emulator and the demo."""
