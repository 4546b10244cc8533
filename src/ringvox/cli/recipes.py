from ringvox.recipes import find_recipe, recipe_names

__all__ = ["find_recipe", "recipe_names"]
