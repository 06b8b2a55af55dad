import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, n_inputs, n_classes, seed, width=64, learning_rate=3e-3, epochs=20):
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Sequential(nn.Linear(n_inputs, 2 * width), nn.GLU(), nn.Linear(width, n_classes or 1))
        self.n_classes, self.learning_rate, self.epochs = n_classes, learning_rate, epochs

    def fit(self, x, y, weights):
        x, y, weights = map(torch.from_numpy, (x, y, weights))
        optimizer = torch.optim.AdamW(self.parameters(), self.learning_rate)
        loss = nn.CrossEntropyLoss(reduction="none") if self.n_classes else nn.MSELoss(reduction="none")
        for _ in range(self.epochs):
            for rows in torch.randperm(len(x)).split(64):
                optimizer.zero_grad()
                (loss(self.body(x[rows]).squeeze(1), y[rows]) * weights[rows]).mean().backward()
                optimizer.step()
            yield  # hpo scores the epoch, draws the curves and keeps the best state

    @torch.no_grad()
    def predict(self, x):
        output = self.body(torch.from_numpy(x))
        return (output.softmax(1) if self.n_classes else output[:, 0]).numpy()

    def state(self):
        return {name: value.numpy() for name, value in self.state_dict().items()}

    def restore(self, state):
        self.load_state_dict({name: torch.tensor(value) for name, value in state.items()})
