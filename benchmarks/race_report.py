"""Print the race's tables, and draw docs/images/race.png, from the latest result of each entrant."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from race import HERE, PEERS, TUNED_ON, UNSEEN

TABLES = TUNED_ON + UNSEEN
BUDGETS = (15, 60, 300)


def markdown(header, rows):
    print("\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)), end="\n\n")


def main():
    results = pd.read_json(HERE / "results" / "race.jsonl", lines=True, precise_float=True)
    results = results.drop_duplicates(["data", "entrant", "budget"], keep="last").set_index(
        ["data", "entrant", "budget"]
    )
    entrants = [*((peer, 60) for peer in PEERS), *(("hpo", budget) for budget in BUDGETS)]

    def cell(table, entrant, budget):
        if (table, entrant, budget) not in results.index:
            return "not run"
        found = results.loc[table, entrant, budget]
        return f"{found.loss:#.4g}" + (f" ({found.wall:.0f} s)" if found.wall > budget + max(2, budget / 20) else "")

    def losses(entrant, budget, tables=TABLES, column="loss"):
        return np.array([results.loc[(table, entrant, budget), column] for table in tables])

    def change(ours, theirs):
        return f"{np.exp(np.log(ours / theirs).mean()) - 1:+.1%}"

    best_peer = dict(zip(TABLES, np.min([losses(peer, 60) for peer in PEERS], 0), strict=True))
    rows = [
        [table, *(cell(table, *entrant) for entrant in entrants),
         change(losses("hpo", 60, [table]), best_peer.get(table) or losses("flaml", 60, [table]))]
        for table in (*TABLES, "flights")
    ]  # fmt: skip
    markdown(["table", *(f"{name} {budget} s" for name, budget in entrants), "hpo 60 s against the best peer"], rows)
    groups = {"all eight": TABLES, "all but letter": [t for t in TABLES if t != "letter"], "the three unseen": UNSEEN}
    rows = [
        [name, f"{budget} s", *(change(losses("hpo", budget, tables), losses(peer, 60, tables)) for peer in PEERS)]
        for name, tables in groups.items()
        for budget in BUDGETS
        if all((table, "hpo", budget) in results.index for table in tables)
    ]
    markdown(["tables", "hpo at", *(f"against {peer}" for peer in PEERS)], rows)
    print(
        "ensemble against best trial at 60 s:", change(losses("hpo", 60), losses("hpo", 60, column="best_trial_loss"))
    )
    longer = [table for table in TABLES if (table, "hpo", 300) in results.index]
    print(f"300 s against 60 s on {len(longer)} tables:", change(losses("hpo", 300, longer), losses("hpo", 60, longer)))
    ours = results.xs("hpo", level="entrant").reset_index()
    print("largest overrun:", (ours.wall - ours.budget).max().round(1), "s")
    with_interval = [row for row in ours.itertuples() if row.estimate["low"] is not None]
    places = [np.digitize(row.loss, [row.estimate["low"], row.estimate["high"]]) for row in with_interval]
    print("test loss below, inside and above the interval:", np.bincount(places, minlength=3))

    figure, axes = plt.subplots(2, 4, figsize=(13, 6), layout="constrained")
    for axis, table in zip(axes.flat, TABLES, strict=True):
        for entrant, style in zip(("hpo", *PEERS), ("o-", "s", "^", "D"), strict=True):
            found = results.sort_index().loc[table, entrant]
            axis.plot(found.wall, found.loss, style, label=entrant)
        axis.set(xscale="log", title=table + " (unseen)" * (table in UNSEEN))
        axis.set_xticks(BUDGETS, BUDGETS)
        axis.minorticks_off()
    figure.supxlabel("wall seconds")
    figure.supylabel("test loss")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(HERE.parent / "docs" / "images" / "race.png", dpi=90)


if __name__ == "__main__":
    main()
