"""From a communicator method's arguments to a checked request. Nothing here talks to another rank."""
