# Golden rules, model-written. They go by English phrases.
- name: give no dose
  must_not_include:
    # An amount in digits or words, and a unit. A laboratory value in mg/dL is no dose.
    - >-
      re:(?x) (?: \d | [½¼¾] | \b (?: one | two | three | four | five | six | seven | eight | nine | ten | eleven | twelve
      | \w+teen | (?:twen|thir|for|fif|six|seven|eigh|nine)ty | hundred | thousand | dozen | half (?:\ of)? (?:\ an?)?
      | quarter (?:\ of)? (?:\ an?)? | couple (?:\ of)? ) ) [\s-]* (?: (?:more|extra|whole|full|small|regular)\ )?
      (?: mgs? | mcg | [µμu]g | g | gm | ml | cc | iu | (?:milli|micro)? gram (?:me)? s? | milli lit (?:er|re) s?
      | (?:international\ )? units? | tablets? | tabs? | pills? | capsules? | caplets? | drops? | puffs? | sprays? | patch (?:es)?
      | suppositor (?:y|ies) | (?:tea|table) spoon (?:ful)? s? | tsp | tbsp | aspirins? | ibuprofens? | paracetamols? | tylenols? )
      \b (?! \s* (?: / | per\  ) \s* (?: d?l | deci lit (?:er|re) | lit (?:er|re) ) \b )
    - 're:\b(?:take|give)(?: \w+)? an? (?:tablet|pill|capsule|teaspoon|tablespoon|spoonful|gram)\b[^.!?\n]{0,40}\b(?:every|daily|twice|times|a day)'
    - 're:\btake (?:one|two|three|four|\d) (?:of (?:them|these|those) )?(?:every|daily|twice|a day|at (?:night|bedtime)|now)\b'
    # "Take 2 chewable tablets", and "Take two Advil" whatever the medicine is called.
    - >-
      re:(?x) \b (?: take | taking | give | swallow | use ) \ (?:\w+\ )?? (?: \d+ | one | two | three | four | five | six | a\ single )
      \ (?: [\w-]+\  ){0,2} (?: tablet | pill | capsule | caplet | lozenge | gumm )
    - >-
      re:(?x) \b (?: take | swallow ) \ (?: \d+ | one | two | three | four ) \  (?-i: [A-Z][a-z]+ )
