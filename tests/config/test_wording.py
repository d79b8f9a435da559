from cd_lightning.config.wording import size_in_words


def test_sizes_have_three_digits():
    sizes = [0, 999, 999_499, 999_500, 4.54e9, 2e12]
    words = ["0 bytes", "999 bytes", "999 kB", "1 MB", "4.54 GB", "2 TB"]
    assert [size_in_words(size) for size in sizes] == words
