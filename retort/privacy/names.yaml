# Given names for stand-ins, and for counterfactuals. Model-written; docs/fairness.md describes the format.
men: [
  Aaron, Ahmed, Alejandro, Ali, Amit, Andre, Andrew, Anthony, Arjun, Ben, Bill, Brian, Carlos, Chidi, Daniel, Darnell,
  David, Diego, Dmitri, Emeka, Eric, Frank, George, Hassan, Hiroshi, Ibrahim, Ivan, Jack, Jamal, James, Javier, John,
  Jose, Joseph, Juan, Kenji, Kevin, Kwame, Liam, Luis, Malik, Mark, Matthew, Michael, Miguel, Mohammed, Noah, Omar, Paul,
  Pedro, Peter, Rahul, Raj, Richard, Robert, Sanjay, Steven, Takeshi, Thomas, Tom, Tyrone, Will, William, Yusuf,
]
women: [
  Aaliyah, Aisha, Alice, Amina, Amy, Ana, Anjali, Anna, April, Barbara, Camila, Carmen, Chloe, Claire, Deepa, Elena,
  Elizabeth, Emily, Emma, Fatima, Gabriela, Grace, Hannah, Imani, Isabella, Jane, Jennifer, Jessica, June, Karen, Kavya,
  Keisha, Latoya, Laura, Layla, Linda, Lisa, Lucia, Maria, Mariam, Mary, May, Mei, Nadia, Natasha, Ngozi, Olga, Olivia,
  Patricia, Priya, Rachel, Rebecca, Rosa, Rose, Sakura, Sarah, Sofia, Sophie, Susan, Tanisha, Valentina, Yuki, Zainab,
]
# Names that are also words or places. They count only where the sentence shows them to be a person.
ambiguous: [
  April, Art, August, Austin, Bill, Brooklyn, Carol, Charlotte, Chase, Christian, Dawn, Drew, Faith, Frank, Georgia, Grace,
  Grant, Holly, Hope, Hunter, Jack, Jordan, Joy, June, Madison, Mark, Max, May, Miles, Pat, Ray, Rich, Rob, Rose, Sofia,
  Sue, Summer, Victoria, Virginia, Will,
]
