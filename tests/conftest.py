from hypothesis import HealthCheck, settings

# Seeded and quick by default. `pytest --hypothesis-profile thorough` searches harder, at random.
common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", derandomize=True, max_examples=25, **common)
settings.register_profile("thorough", derandomize=False, max_examples=500, **common)
settings.load_profile("quick")
