"""XGBoost's side of the tests: `serve PORT [TLS]`, `train ADDRESS RANK [TLS]` or `reduce ADDRESS RANK`.

TLS is three files: this end's key, its certificate, and the certificate that it trusts.
"""

import hashlib
import sys
from typing import Any

import numpy as np  # type: ignore[import-not-found]
import xgboost  # type: ignore[import-not-found]
import xgboost.federated  # type: ignore[import-not-found]

SITES = 3


def serve(port: str, *tls: str) -> None:
    files = dict(zip(["server_key_path", "server_cert_path", "client_cert_path"], tls))
    print(f"listening on 127.0.0.1:{port}", flush=True)  # Clients wait until it does.
    xgboost.federated.run_federated_server(SITES, int(port), **files)


def site(address: str, rank: str, *tls: str) -> Any:
    names = ["client_key", "client_cert", "server_cert"]
    return xgboost.collective.CommunicatorContext(
        dmlc_communicator="federated",
        federated_server_address=address,
        federated_world_size=SITES,
        federated_rank=int(rank),
        **{f"federated_{name}_path": path for name, path in zip(names, tls)},
    )


def reduce(address: str, rank: str) -> None:
    with site(address, rank):
        for length in [1, 1 << 20]:
            xgboost.collective.allreduce(np.ones(length), xgboost.collective.Op.SUM)


def train(address: str, rank: str, *tls: str) -> None:
    features = np.random.default_rng(1).normal(size=(3000, 8))
    labels = (features[:, 0] * features[:, 1] + features[:, 2] > 0).astype(float)
    # Each site sees its own range of one feature, so none could learn the model alone.
    mine = np.array_split(np.argsort(features[:, 0]), SITES)[int(rank)]
    with site(address, rank, *tls):
        settings = {"objective": "binary:logistic", "max_depth": 4, "nthread": 1}
        model = xgboost.train(settings, xgboost.DMatrix(features[mine], labels[mine]), 10)
    chance = model.predict(xgboost.DMatrix(features)).astype(float)
    print("model", hashlib.sha256(model.save_raw("json")).hexdigest())
    print("loss", -np.mean(np.log(np.where(labels == 1, chance, 1 - chance))))


if __name__ == "__main__":
    assert xgboost.__version__ == "3.2.0"
    globals()[sys.argv[1]](*sys.argv[2:])
