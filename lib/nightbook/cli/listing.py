"""`nightbook list`."""

import typer

from nightbook.cli import options


def list_recipes(context: typer.Context, suite: options.SuiteFolder = None) -> None:
    """Show the recipes, their profiles, and the baselines of each."""
    found = options.find_suite(context, suite)
    recipes = found.recipes()
    for recipe in recipes:
        print(recipe)
        for profile in found.profiles(recipe):
            stored = sorted(path.stem for path in found.baselines(recipe, profile).glob("*.json"))
            print(f"  {profile:<8} {', '.join(stored) or 'no baseline'}")
    for name in found.with_baseline():
        if name not in recipes:
            print(f"{name} has baselines, but no notebook. Restore it, or delete {found.root / 'baselines' / name}")
    if not recipes:
        print(f"{found.root / 'notebooks'} has no recipe. Add one: nightbook new NAME")
