"""What people would write without dkjax. Each imports only what it needs, since three also run as commands."""

import sys
import warnings

import numpy as np


def numpy_pass(batches):
    total = 0
    for batch in batches:
        batch = batch.astype(np.float64)
        total += batch.T @ batch
    return np.linalg.eigvalsh(total)


def tensor(array):
    import torch

    return torch.as_tensor(array, device="cuda" if torch.cuda.is_available() else "cpu")


def torch_pass(batches):
    import torch

    total = 0
    for batch in batches:
        batch = tensor(batch).double()
        total += batch.T @ batch
    return torch.linalg.eigvalsh(total).cpu()


def torch_network(network):
    import torch

    modules = []
    for weight, bias in network.layers:
        layer = torch.nn.Linear(*weight.shape)
        layer.weight.data, layer.bias.data = tensor(np.array(weight).T.copy()), tensor(np.array(bias))
        modules += [layer, torch.nn.ReLU()]
    return torch.nn.Sequential(*modules[:-1])


def torch_outputs(model, x):
    import torch

    with torch.inference_mode():
        return torch.cat([model(batch) for batch in tensor(x).split(4096)]).cpu().numpy()


def with_hooks(network, x):
    import torch

    model, sums = torch_network(network), {}

    def hook(layer, inputs):
        a = inputs[0].double()
        sums[layer] = sums.get(layer, 0) + a.T @ a

    for layer in model[2::2]:
        layer.register_forward_pre_hook(hook)
    torch_outputs(model, x)
    return [torch.linalg.eigvalsh(total).cpu() for total in sums.values()]


def torch_training(network, x, y, batch, steps, rate=1e-2):
    import torch

    model = torch_network(network)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    batches = list(zip(tensor(x).split(batch), tensor(y).split(batch), strict=True))
    for step in range(steps):
        inputs, targets = batches[step % len(batches)]
        optimizer.param_groups[0]["lr"] = rate * min(20 * (step + 1), steps - step) / steps
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    model[0].bias.cpu()  # waits for the device
    return model


def torch_mean(networks, x):
    """Of stacked networks, in chunks that stay in the cache."""
    import torch

    layers, means = [(tensor(weight), tensor(bias)[:, None]) for weight, bias in networks.layers], []
    for chunk in tensor(x).split(64):
        a = chunk.expand(len(layers[0][0]), -1, -1)
        for index, (weight, bias) in enumerate(layers):
            a = torch.baddbmm(bias, a.relu_() if index else a, weight)
        means.append(a.mean(0))
    return torch.cat(means).cpu()


def scaled(model):
    from sklearn.compose import TransformedTargetRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    return TransformedTargetRegressor(make_pipeline(StandardScaler(), model), transformer=StandardScaler())


def sklearn_network(hidden, batch, epochs):
    from sklearn.neural_network import MLPRegressor

    return MLPRegressor(hidden_layer_sizes=hidden, batch_size=batch, max_iter=epochs, n_iter_no_change=epochs)


def grid_search(seed, epochs=2000):
    from sklearn.model_selection import GridSearchCV, KFold
    from sklearn.neural_network import MLPRegressor

    grid = {
        "hidden_layer_sizes": [(50,), (100,), (64, 64)],
        "alpha": [1e-3, 3e-2, 1.0],
        "solver": ["adam", "lbfgs"],
    }
    folds = KFold(3, shuffle=True, random_state=seed)
    return scaled(GridSearchCV(MLPRegressor(max_iter=epochs, random_state=seed), grid, cv=folds, n_jobs=-1))


def fitted(model, x, y):
    with warnings.catch_warnings(action="ignore"):
        return model.fit(x, y)


def fit_command(table, out):
    import joblib
    import pandas as pd

    rows = pd.read_csv(table)
    joblib.dump(fitted(grid_search(0), rows.iloc[:, :-1], rows.iloc[:, -1]), out)


def predict_command(model, table):
    import joblib
    import pandas as pd

    predictions = joblib.load(model).predict(pd.read_csv(table).iloc[:, :-1])
    pd.DataFrame({"prediction": predictions}).to_csv(sys.stdout, index=False)


def spectrum_command(path):
    rows = np.load(path, mmap_mode="r")
    mu = numpy_pass(rows[start : start + 4096] for start in range(0, len(rows), 4096))
    print(np.sum(mu / (mu + 1e-4 * mu.sum())))


if __name__ == "__main__":
    {"fit": fit_command, "predict": predict_command, "spectrum": spectrum_command}[sys.argv[1]](*sys.argv[2:])
