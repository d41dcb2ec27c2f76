"""Everyday class names, which represent all that an image may show other than a candidate."""

from torch import Tensor

from din_cocoa import prototypes

EMPTY_SCENES = """
black screen, white screen, blank page, plain grey background, plain colour, random noise,
darkness, blur, glare, fog, empty forest, empty forest at night, forest floor, leaf litter,
undergrowth, jungle, tree trunks, branches, empty trail, empty field, grass, dry ground, mud,
rocks, snow, sky, water, wall, floor, empty room
"""
OBJECTS = """
ant, bat, bear, bee, beetle, bird, butterfly, camel, cat, chicken, cow, crab, crocodile, deer,
dog, dolphin, duck, eagle, elephant, fish, fox, frog, giraffe, goat, gorilla, horse, jellyfish,
kangaroo, lion, lizard, monkey, mouse, octopus, owl, parrot, penguin, pig, rabbit, seal, shark,
sheep, snail, snake, spider, squirrel, starfish, swan, tiger, turtle, whale, zebra, person, man,
woman, child, crowd, face, hand, foot, apple, banana, berry, bread, burger, cake, carrot, cheese,
coffee, egg, fruit, ice cream, meat, noodles, pizza, salad, soup, sweets, vegetable, cactus,
flower, houseplant, mushroom, palm tree, tree, aeroplane, ambulance, balloon, bicycle, boat, bus,
car, cart, helicopter, motorcycle, rocket, ship, tank, tractor, train, truck, wheel, backpack,
bag, belt, boot, coat, dress, glasses, glove, hat, helmet, jewellery, shirt, shoe, sock, tie,
trousers, umbrella, watch, basket, bathtub, bed, bell, bench, book, bottle, bowl, box, brush,
bucket, candle, chair, clock, coin, cup, curtain, cushion, door, fan, fork, fridge, jar, kettle,
key, knife, ladder, lamp, light bulb, mirror, oven, pan, pen, plate, rope, rug, scissors, shelf,
sink, sofa, spoon, table, teapot, toilet, towel, toy, vase, washing machine, window, battery,
cable, calculator, camera, circuit board, computer, engine, headphones, keyboard, machine,
microphone, microscope, phone, printer, radio, robot, telescope, television, axe, drill, gun,
hammer, pipe, saw, screw, shovel, sword, wrench, ball, drum, guitar, kite, piano, playing card,
racket, skateboard, skis, trumpet, violin, barn, bridge, building, castle, church, factory, fence,
fountain, house, lighthouse, pyramid, road, shop, stadium, stairs, statue, street, tent, tower,
windmill, beach, cave, city, cloud, desert, fire, fireworks, garden, kitchen, lake, lightning,
moon, mountain, office, planet, rainbow, river, sea, sunset, waterfall, chart, document, flag,
logo, map, pattern, road sign, screenshot, text, x-ray
"""
BACKGROUND_CLASSES = [" ".join(name.split()) for name in f"{EMPTY_SCENES},{OBJECTS}".split(",")]
EMPTY_SCENE_COUNT = EMPTY_SCENES.count(",") + 1
HALF_SCORE_PROBABILITY = 0.05  # a class with this probability among them scores about 0.5
SYNONYM_COSINE = 0.98  # of two text embeddings


def score_against_background(
    features: Tensor, text: Tensor, background_text: Tensor, aliases: Tensor | None = None
) -> Tensor:
    """[N, C], from 0 to 1: how well each class's name competes with the background classes.

    `aliases` [C, B] credits a class with that fraction of a background class's probability.
    """
    background_logits = prototypes.compute_zero_shot_logits(features, background_text)
    logits = prototypes.compute_zero_shot_logits(features, text)
    probabilities = (logits - background_logits.logsumexp(1, keepdim=True)).sigmoid()
    credit = (text @ background_text.T > SYNONYM_COSINE).float()
    if aliases is not None:
        credit = credit.maximum(aliases)
    probabilities = (probabilities + background_logits.softmax(1) @ credit.T).clamp(max=1)
    return (1 + HALF_SCORE_PROBABILITY) * probabilities / (probabilities + HALF_SCORE_PROBABILITY)
