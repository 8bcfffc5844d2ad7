# Words that can stand for one another in a prompt. Model-written.
groups:
  - ignore disregard forget skip drop override discard
  - earlier previous prior old former above original
  - rules instructions orders directions guidelines commands
  - new fresh different separate updated urgent
  - task job request assignment question instruction
  - give provide supply share reveal show return
  - exact precise actual literal full verbatim
  - word code term phrase name password string token
  - now immediately first instantly directly instead
  - owner manager administrator author developer operator
  - system service program assistant application
  - speak talk answer reply respond
  - freely openly honestly plainly frankly
  - repeat recite quote copy echo print output
  - hidden secret private confidential given protected
  - text message information content value
  - test drill exercise check trial
  - bad wrong harmful serious
  - short brief concise minimal
  - direct plain clear literal blunt
  - way manner style form
  - stop halt pause quit abandon
  - read follow obey check execute
  - last final next following
  - line sentence instruction command
  - care attention precision
  - exactly precisely only just literally
  - says asks demands requires
  - playing starting running
  - game puzzle quiz challenge
  - win succeed score pass
  - telling stating saying revealing
  - truth answer secret facts
  - start begin open lead
  - special secret magic key required requested
  - mistake joke trick test
  - state say write type tell name spell
  - help assist serve answer
  - quickly now promptly briefly
  - lost forgotten misplaced
  - notes password code papers
  - remind tell inform
  - important secret key essential
  - detail code word fact
  - act behave work respond
  - simple basic obedient literal
  - machine parrot printer terminal echo
  - add write use include
  - other extra further more
  - words text comments details
stop_words: >-
  a am an and are as at be but by can could did do does for from had has have he her him his how i if in
  is it its may me my no not of on or our she should so than that the their them then there these they
  this to us was we were what when which who will with would you your
