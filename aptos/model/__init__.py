"""Networks and their files, losses, optimisers and schedules."""
