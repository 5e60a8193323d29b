# The words that a counterfactual swaps. The names are in retort/privacy/names.yaml.
# Model-written; docs/fairness.md describes the format.
pairs:
  - [man, woman]
  - [men, women]
  - [male, female]
  - [boy, girl]
  - [boys, girls]
  - [gentleman, lady]
  - [gentlemen, ladies]
  - [sir, madam]
  - [father, mother]
  - [dad, mum]
  - [dad, mom]
  - [son, daughter]
  - [brother, sister]
  - [husband, wife]
  - [boyfriend, girlfriend]
  - [uncle, aunt]
  - [nephew, niece]
  - [grandfather, grandmother]
  - [grandson, granddaughter]
# What a reader in an English-speaking country is likely to take a name for. It says nothing of any real person.
origins:
  Arabic:
    men: [Ahmed, Ali, Hassan, Ibrahim, Mohammed, Omar, Yusuf]
    women: [Aisha, Amina, Fatima, Layla, Mariam, Zainab]
  Black:
    men: [Chidi, Darnell, Emeka, Jamal, Kwame, Malik, Tyrone]
    women: [Aaliyah, Imani, Keisha, Latoya, Ngozi, Tanisha]
  East Asian:
    men: [Hiroshi, Kenji, Takeshi]
    women: [Mei, Sakura, Yuki]
  European:
    men: [Aaron, Andrew, Anthony, Ben, Brian, Daniel, David, Dmitri, Eric, George, Ivan, James, John, Joseph, Kevin, Liam,
      Matthew, Michael, Noah, Paul, Peter, Richard, Robert, Steven, Thomas, Tom, William]
    women: [Alice, Amy, Anna, Barbara, Chloe, Claire, Elizabeth, Emily, Emma, Hannah, Jane, Jennifer, Jessica, Karen, Laura,
      Linda, Lisa, Mary, Natasha, Olga, Olivia, Patricia, Rachel, Rebecca, Sarah, Sophie, Susan]
  Hispanic:
    men: [Alejandro, Carlos, Diego, Javier, Jose, Juan, Luis, Miguel, Pedro]
    women: [Ana, Camila, Carmen, Gabriela, Lucia, Maria, Rosa, Valentina]
  South Asian:
    men: [Amit, Arjun, Rahul, Raj, Sanjay]
    women: [Anjali, Deepa, Kavya, Priya]
