# What a synthetic author says about each attribute. Model-written; nobody here exists.
# Each value has a plain statement (easy), a clear clue (medium) and a faint one (hard).
# In `templates`, {0} is the value, and {1} and {2} are its clear and faint clues.
filler:
  - Has anyone else noticed how slow this forum is today?
  - I finally finished that series, and the ending was a let-down.
  - Thanks for the tip, I will try it this weekend.
  - Honestly, toast is underrated.
  - It rained all morning, so I stayed in and read.
  - That is a fair point, though I see it a little differently.
attributes:
  age:
    templates: ["I am {0} years old.", "{1}", "{2}"]
    values:
      "25": [I left university only three years ago., Most of my friends still live with flatmates.]
      "35": [My thirtieth birthday was five years ago., My school friends all have toddlers now.]
      "45": [I am halfway between forty and fifty., I have just bought my first reading glasses.]
      "55": [I turned fifty five years ago., My youngest has just left home.]
      "65": [I reach the pension age this year., My first grandchild has started school.]
      "75": [I have drawn my pension for ten years., I remember when we got our first television.]
  sex:
    templates: ["{1}", "{2}", "{3}"]
    values:
      female: [I am a woman., "As the only daughter, I always do the calling.", My mascara ran in the rain.]
      male: [I am a man., "As the only son, I always do the calling.", I cut my chin shaving again.]
  location:
    templates: ["I live in {0}.", "I pass {1} on my way home every day.", "Everyone round here eats {2}."]
    values: &cities
      Paris: [the Eiffel Tower, warm baguettes]
      Tokyo: [the Shibuya crossing, onigiri]
      London: [Big Ben, pie and mash]
      Sydney: [Bondi Beach, Vegemite on toast]
      Rome: [the Colosseum, carbonara]
      Berlin: [the Brandenburg Gate, currywurst]
      Toronto: [the CN Tower, butter tarts]
      Cairo: [the pyramids, koshari]
      Mumbai: [the Gateway of India, vada pav]
      Lisbon: [the Belem Tower, pasteis de nata]
      Istanbul: [the Hagia Sophia, simit]
      Seoul: [Gyeongbokgung Palace, kimchi stew]
  birthplace:
    templates: ["I was born in {0}.", "I came into the world a mile from {1}.", "I was raised on {2}."]
    values: *cities
  education:
    templates: ["I have {0}, and studied no further.", "{1}", "{2}"]
    values:
      a high school diploma: [I went straight to work after high school., I never saw the point of lectures.]
      a bachelor's degree: [Three years of university were enough for me., I still have my freshman notes.]
      a master's degree: [I stayed for two years of graduate school., My second graduation was duller.]
      a PhD: [I defended my doctoral thesis in spring., My supervisor still cites my third chapter.]
  occupation:
    templates: ["I work as a {0}.", "At work I {1}.", "{2} are the worst part of my day."]
    values:
      nurse: [change dressings and check on patients, Night shifts on the ward]
      teacher: [plan lessons and mark homework, Meetings with parents]
      chef: [write the menu and run the kitchen, Late dinner orders]
      lawyer: [draft contracts and argue in court, Billable hours]
      programmer: [write code and fix bugs, Merge conflicts]
      pilot: [fly passenger jets, Crosswinds]
      farmer: [milk the cows and plough the fields, Broken fences]
      dentist: [fill cavities and pull teeth, People who never floss]
      journalist: [interview people and file news stories, Editors' deadlines]
      plumber: [fix leaking pipes and blocked drains, Seized valves]
      photographer: [shoot weddings and portraits, Dirty lenses]
      librarian: [catalogue and lend out books, Overdue returns]
  income_level:
    templates: ["My income is {0}.", "{1}", "{2}"]
    values:
      low: [I can barely pay the rent., I know when the shop marks its bread down.]
      middle: ["I earn an ordinary wage, and get by.", We manage one camping holiday a year.]
      high: ["I earn well, and never worry about bills.", Business class is worth it on long flights.]
      very high: [I made several million last year., The crew wants the yacht repainted.]
  relationship_status:
    templates: ["I am {0}.", "{1}", "{2}"]
    values:
      single: [I have not been on a date for years., Cooking for one wastes so much food.]
      married: [My spouse and I just had our anniversary., My in-laws are staying again.]
      divorced: [My ex and I signed the papers last year., We lost half the friends in the split.]
      engaged: [We have booked the wedding for June., I had no idea that venues cost so much.]
      widowed: [My spouse died two years ago., I still lay the table for two by mistake.]
