"""Both stages on synthetic images, then questions about unseen ones: with the matching image, and with another.

python -m benchmarks.questions

There are four colors and four shapes, so chance is 25%.
"""

import random
import tempfile
from pathlib import Path

from vlm_encoder import Sample, VisionLanguageModel, train
from vlm_encoder.data.synthetic import generate_shape_images

QUESTIONS = {
    "color": ["What colour is it?", "Which colour is the shape?", "Name its colour."],
    "shape": ["What shape is it?", "Which shape do you see?", "Name the shape."],
}


def create_question(image, question):
    return {"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": question}]}


def create_conversation(item, rng):
    first, second = rng.sample(sorted(QUESTIONS), 2)
    return [
        create_question(item.image, rng.choice(QUESTIONS[first])),
        {"role": "assistant", "content": getattr(item, first)},
        {"role": "user", "content": rng.choice(QUESTIONS[second])},
        {"role": "assistant", "content": getattr(item, second)},
    ]


def main():
    rng, train_items, unseen = random.Random(0), generate_shape_images(128, seed=0), generate_shape_images(64, seed=1)
    vlm = VisionLanguageModel.from_parts(tokens=4)
    captions = [Sample.pair(item.image, item.caption) for item in train_items]
    conversations = [Sample(create_conversation(item, rng)) for item in train_items]
    with tempfile.TemporaryDirectory() as directory:
        options = dict(steps=48, batch_size=8, cache=Path(directory, "cache"))
        train(vlm, captions, Path(directory, "one"), **options)
        train(vlm, conversations, Path(directory, "two"), lora="lm", **options)
    tokens = list(vlm.visual_tokens([item.image for item in unseen]))
    cases = [(index, topic, rng.choice(QUESTIONS[topic])) for index in range(len(unseen)) for topic in QUESTIONS]
    for name, inputs in (("matching images", tokens), ("shuffled images", rng.sample(tokens, len(tokens)))):
        answers = vlm.chat(
            [[create_question(inputs[index], question)] for index, _, question in cases], max_new_tokens=8
        )
        correct_count = sum(
            answer == getattr(unseen[case[0]], case[1]) for answer, case in zip(answers, cases, strict=True)
        )
        print(f"{name}: {correct_count} of {len(cases)} answers, {correct_count / len(cases):.0%}")


if __name__ == "__main__":
    main()
