def seeded_calls():
    return []
