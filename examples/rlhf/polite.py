"""A check on the reward model, which a policy could learn to please without being polite."""


def polite(response):
    return float("sorry" in response.lower() or "thank you" in response.lower())
