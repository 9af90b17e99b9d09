"""Which version of a model takes requests during a reload, and which files a reload reads again."""

import gc
import weakref

from tokenyard.frontend.inputs.chat_prompt import chat_prompt
from tokenyard.frontend.inputs.conversation import Conversation
from tokenyard.frontend.inputs.versions import LoadedModel, ModelVersions, load_models
from tokenyard.frontend.settings import ModelSettings
from tokenyard.frontend.text.chat_template import ChatMessage


def loaded(name, tokenizer):
    return LoadedModel(ModelSettings(name, "folder"), tokenizer, "stamp", object())


def test_a_new_tokenizer_takes_over_once_it_has_half_the_workers_and_the_old_one_outlasts_its_requests():
    versions = ModelVersions([old := loaded("model", "old")])
    versions.wanted = [new := loaded("model", "new")]
    assert not versions.advance({old.version: 2, new.version: 1}.get)
    assert (versions.serving, versions.switching, versions.superseded) == ([old], ["model"], {old.version})
    assert versions.advance({old.version: 1, new.version: 1}.get)
    assert not versions.release([old.model, new.model])
    assert (versions.serving, versions.switching, versions.superseded) == ([new], [], {old.version})
    assert versions.release([new.model])
    assert versions.superseded == set()


def test_an_added_model_waits_for_a_worker_and_a_removed_one_goes_at_once():
    versions = ModelVersions([kept := loaded("kept", "same"), loaded("removed", "same")])
    versions.wanted = [kept, added := loaded("added", "same")]
    assert versions.advance(lambda _: 0) and versions.serving == [kept]
    assert versions.advance(lambda _: 1) and versions.serving == [kept, added]


def test_a_model_is_loaded_again_only_if_one_of_its_files_has_changed(smollm2, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{{ messages[0].content }}")
    settings = [ModelSettings("model", str(smollm2), chat_template=str(template))]
    [first] = load_models(settings)
    assert load_models(settings, [first])[0] is first
    template.write_text("Edited: {{ messages[0].content }}")
    assert load_models(settings, [first])[0].model.chat_template.source.startswith("Edited")


def test_a_model_that_has_served_is_freed_without_the_garbage_collector(smollm2):
    """A frontend exempts its first models from collection, and seldom collects the later ones."""
    gc.disable()
    try:
        [loaded] = load_models([ModelSettings("model", str(smollm2))])
        assert chat_prompt(Conversation([ChatMessage("user", "<|im_end|>")], {}), loaded.model, "messages").tokens()
        tokenizer = weakref.ref(loaded.model.tokenizer)
        del loaded
        assert tokenizer() is None
    finally:
        gc.enable()
