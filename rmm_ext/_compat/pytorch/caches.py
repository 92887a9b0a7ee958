"""Has torch fill its own caches again, where a pause has taken them.

The adaptor keeps them out of regions. They are emptied only where that does not save them, since
a captured graph may have their addresses. Tried on torch 2.10 and 2.14.
"""

from rmm_ext._adaptor import choice


def after_pause(device: int, *, of_region: bool, keep: bool) -> None:
    if not choice.made or not choice.serves_torch():
        return
    are_lost = not choice.made.is_adaptor if of_region else not keep
    if not are_lost:
        return
    import torch

    torch.clear_autocast_cache()
    if torch.cuda.is_initialized():
        # cuDNN's dropout state is made anew after the generator is set, even to what it was.
        generator = torch.cuda.default_generators[device]
        generator.set_state(generator.get_state())
