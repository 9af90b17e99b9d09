"""Paragraphs for the `rewrite` workload. Each has two mistakes of spelling, on purpose."""

PARAGRAPHS = (
    (
        "The ferry leaves the island at seven every morning, unless the wind is too strong. Most of the passengers "
        "are students who go to the school on the mainland, and they usualy finish their homework on the way. The "
        "captain has made the same crossing for twenty years, so he knows every rock in the bay. In winter the trip "
        "takes almost an hour, becuase he has to steer around the ice. When the boat finally arrives, a bus is "
        "waiting at the harbor to take everyone into town."
    ),
    (
        "Our team moved the billing service to a new database last week. The old one was running out of space, and "
        "the nightly reports took more then three hours. We copied the records in small batches and compared the "
        "totals after each batch. Two customers recieved the same invoice twice, and we have already written to both "
        "of them. The reports now finish in twenty minutes. We will keep the old database for one more month, in case "
        "we need to go back."
    ),
    (
        "To make the soup, chop two onions and cook them slowly in butter untill they are soft. Add the carrots, the "
        "potatoes and enough water to cover them. Let the pot simmer for half an hour, and stir it from time to time "
        "so that nothing sticks to the bottom. When the vegtables are tender, mash about half of them with a fork. "
        "Season the soup with salt and pepper, and serve it with fresh bread. It tastes even better on the second "
        "day."
    ),
    (
        "Bees find their way home by watching the position of the sun. When a worker discovers a field of flowers, "
        "she returns to the hive and performs a short dance. The angle of the dance tells the others wich direction "
        "to fly, and its length tells them how far to go. Scientists did not beleive this at first, because it seemed "
        "too clever for such a small animal. Later experiments showed that the bees even correct for the movement of "
        "the sun during the day."
    ),
    (
        "The library will be closed from Monday to Thursday while the roof is being repaired. Books that are due "
        "during those days can be returned the folowing week without a fine. The reading group will meet in the town "
        "hall instead, at the usual time. If you have reserved a book, we will send you a message when it is ready to "
        "collect. We are sorry for the trouble, and we hope that the new roof will definately keep the rain off the "
        "history shelves."
    ),
    (
        "My grandfather kept a small workshop behind his house, where he repaired clocks for the whole village. He "
        "never charged much, and he often forgot to charge at all. On Saturdays he let me sort the tiny screws into "
        "seperate jars while he worked. I remeber the smell of oil and the sound of thirty clocks ticking at slightly "
        "different speeds. When they all struck noon, he would put down his tools and we would walk to the kitchen "
        "for lunch."
    ),
)

SHORT_WORDS = sorted({word for text in PARAGRAPHS for word in text.split() if word.isalpha() and len(word) <= 4})
"""Words of about one token each, from which to make up a text of a given length."""
