"""The sandbox: a local fleet of real servers, with an emulated link for each ship, and the demo that runs on it."""
