"""A strategy from outside the package: plain L2 toward the weights that the task started from."""

from hf_incremental import Strategy


class L2(Strategy):
    def __init__(self, strength):
        self.strength = strength

    def before_task(self, context):
        self.old = [weight.detach().clone() for weight in context.model.base_model.parameters()]

    def penalty(self, context, batch, outputs):
        pairs = zip(context.model.base_model.parameters(), self.old, strict=True)
        return self.strength * sum((weight - old).square().sum() for weight, old in pairs)
