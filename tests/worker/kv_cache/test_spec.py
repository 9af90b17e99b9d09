from tokenyard.worker.kv_cache.spec import KVCacheSpec, group_layers


def test_layers_with_equal_specs_form_a_group_whose_block_has_a_page_in_each():
    wide, narrow = KVCacheSpec(16, kv_heads=8, head_size=128, element_bytes=2), KVCacheSpec(16, 2, 128, 2)
    groups = group_layers([wide, narrow, wide, wide, narrow])
    assert [(group.spec, group.layers) for group in groups] == [(wide, [0, 2, 3]), (narrow, [1, 4])]
    assert [group.block_bytes for group in groups] == [3 * 65_536, 2 * 16_384]
