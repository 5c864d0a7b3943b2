"""DARTS, with a penalty that pushes each edge to commit to one operation."""

from hvdarts.nas import Method, Setting


class LowEntropy(Method):
    weight = Setting(0.1, "Strength of the entropy penalty")

    def penalty(self, alpha, progress):
        entropy = -(alpha.softmax(-1) * alpha.log_softmax(-1)).sum(-1).mean()
        self.log(entropy=entropy)
        return self.weight * entropy
